"""Creates the `Artifact` that an adapter reads."""

import hashlib
from contextlib import AbstractContextManager
from dataclasses import replace

from novo_adapters import Artifact
from novo_adapters.artifact import Content
from novo_receiver.client import NovoClient
from novo_receiver.content.budget import ByteBudget
from novo_receiver.content.download import Download
from novo_receiver.content.egress import EgressPolicy
from novo_receiver.content.memory import DownloadContent, MemoryLimiter
from novo_receiver.content.origins import OriginRegistry
from novo_receiver.content.parsing import decode_inline_content
from novo_receiver.errors import DeliveryError
from novo_receiver.protocol.delivery import Base64Content, Delivery, RetainedContent, TextContent, UrlContent
from novo_receiver.protocol.deployment import DeploymentIdentity
from novo_receiver.protocol.description import describe_delivery
from novo_receiver.settings import Settings


class ArtifactFactory:
    def __init__(
        self, settings: Settings, api: NovoClient | None, egress_policy: EgressPolicy, identity: DeploymentIdentity
    ) -> None:
        self._identity = identity
        self.trusts_declared_digest = settings.digest_describes_file
        self._max_artifact_bytes = settings.max_artifact_bytes
        self._limits = settings.limits
        self._api = api
        self._egress_policy = egress_policy
        self._prefetch_budget = ByteBudget(settings.limits.max_prefetch_bytes)
        self._origins = OriginRegistry(settings.limits)

    def create_artifact(self, delivery: Delivery) -> Artifact:
        """The content is lazy: nothing is decoded or downloaded until it is read."""
        return Artifact(
            id=delivery.artifact_id,
            kind="tool_result" if delivery.content.kind == TextContent.kind else "export",
            filename=delivery.filename,
            name=delivery.name,
            media_type=delivery.media_type,
            size=delivery.size,
            sha256=delivery.sha256,
            origin=delivery.origin,
            description=describe_delivery(delivery, delivery.sha256, self._identity.get_file_id()),
            _content=self._create_content(delivery),
        )

    async def resolve_size_and_digest(self, delivery: Delivery, artifact: Artifact) -> Artifact:
        """Return `artifact` with the size and digest to verify its content against, and enforce the size limit."""
        if isinstance(delivery.content, RetainedContent):  # They were resolved in the first attempt.
            return artifact
        if not self.trusts_declared_digest:
            size, sha256 = await self._compute_size_and_digest(delivery.content, delivery.size)
            content = self._create_content(replace(delivery, size=size))
            description = describe_delivery(delivery, sha256, self._identity.get_file_id())
            artifact = replace(artifact, size=size, sha256=sha256, description=description, _content=content)
        if artifact.size > (limit := self._max_artifact_bytes):
            message = f"the artifact has {artifact.size} bytes; NOVO_RECEIVER_MAX_ARTIFACT_BYTES is {limit:d}"
            raise DeliveryError("artifact_too_large", message)
        return artifact

    async def reserve_memory(self, artifact: Artifact, limiter: MemoryLimiter) -> AbstractContextManager[object]:
        """Wait for the memory of one save, which is released on exit. A download may start while it waits."""
        if isinstance(artifact._content, DownloadContent):
            return await limiter.reserve_for_download(artifact._content, artifact.size)
        return await limiter.reserve_for_local_content(artifact._content, artifact.size)

    def can_fetch_again(self, content: UrlContent) -> bool:
        """The delivery's URL is a secret and is not stored, so only Novo's API can provide another."""
        return self._api is not None and bool(content.novo_artifact_id)

    def _create_content(self, delivery: Delivery) -> Content:
        content = self._create_content_by_kind(delivery)
        content.prefer_disk = self._limits.memory_limit is not None
        return content

    def _create_content_by_kind(self, delivery: Delivery) -> Content:
        content = delivery.content
        if isinstance(content, UrlContent):
            download = self._create_download(content, delivery.size)
            can_fetch_again = self.can_fetch_again(content)
            return DownloadContent(download, delivery.size, self._prefetch_budget, can_fetch_again=can_fetch_again)
        if isinstance(content, RetainedContent):
            return Content(content.read)
        return Content(lambda: decode_inline_content(content, self._limits))

    def _create_download(self, content: UrlContent, size: int) -> Download:
        return Download(content, size, self._api, self._egress_policy, self._origins, self._limits)

    async def _compute_size_and_digest(
        self, content: TextContent | Base64Content | UrlContent, declared_size: int
    ) -> tuple[int, str]:
        if isinstance(content, UrlContent):
            return await self._create_download(content, declared_size).fetch_size_and_digest()
        size = 0
        digest = hashlib.sha256()
        async for chunk in decode_inline_content(content, self._limits):
            size += len(chunk)
            digest.update(chunk)
        return size, digest.hexdigest()
