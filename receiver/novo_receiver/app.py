"""`Receiver`, the ASGI app."""

from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import httpx
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from novo_adapters import AdapterError
from novo_adapters._support.extras import require_extra
from novo_receiver.background.event import OnEvent
from novo_receiver.background.events import Events
from novo_receiver.components import Components
from novo_receiver.delivery.hooks import AfterSave, AllowLink, BeforeSave, HookRunner, OnFailure
from novo_receiver.environment import require_supported_libraries
from novo_receiver.errors import SettingsError
from novo_receiver.ledger import Ledger
from novo_receiver.limits import Limits
from novo_receiver.protocol import routes
from novo_receiver.protocol.signature import SignatureScheme
from novo_receiver.settings import Settings, get_variable_name
from novo_receiver.storage.registry import NamedStores, Storage
from novo_receiver.telemetry import sentry
from novo_receiver.web.access_log import call_hiding_signature, keep_signature_out_of_spans, may_hold_signature
from novo_receiver.web.actions import Actions
from novo_receiver.web.auth import Authenticator
from novo_receiver.web.errors import handle_routing_error
from novo_receiver.web.files import FilesEndpoint
from novo_receiver.web.health import check_liveness
from novo_receiver.web.results import ResultsEndpoint

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


class Receiver(Starlette):
    """An ASGI app that takes Novo's deliveries at `/novo/results`. Serve it, or mount it.

    A setting left as None is read from the environment: `secret` from `NOVO_RECEIVER_SECRET`, `api_url`
    from `NOVO_API_URL`, and so on. A missing or wrong one raises `SettingsError`.

    The hooks are async or plain. After a crash, a lost lease or a lost ledger they run again for the
    same artifact, so make them idempotent on `artifact.id`. None of them runs for a replayed response.

    Args:
        stores: More stores, by name, or `(name) -> store | None`. They add to `NOVO_RECEIVER_STORES`.
            Links contain the names, so never change one.
        fallback: Where a delivery is held when it cannot be finished. With "none", nothing is held.
        before_save: `(artifact) -> Placement | None`. Chooses a store, labels and a URL, or raises `Refused`.
        before_save_url: The same hook over HTTP, signed with `before_save_secret`.
        after_save: `(artifact, stored, answer)`. The file is durable, and `answer` can still be changed.
        on_failure: `(artifact, error)`. A verified delivery got an error response.
        allow_link: `(request, key) -> bool | Response`. Asked after a link's signature is verified. Only True opens it.
        on_event: `(event)`. A delivery was stored, failed or was deleted. It runs later, and again if it raises.
        api_auth: Replaces `api_key` as a bearer token.
        http_client: Carries API calls and downloads. It stays yours to close.
        middleware: Wraps every route, as in any Starlette app.
    """

    def __init__(
        self,
        *,
        secret: str | None = None,
        previous_secret: str | None = None,
        storage: Storage | None = None,
        storage_options: Mapping[str, Any] | None = None,
        stores: NamedStores | None = None,
        fallback: Storage | None = None,
        fallback_options: Mapping[str, Any] | None = None,
        ledger: Ledger | str | None = None,
        public_url: str | None = None,
        link_key: str | Sequence[str] | None = None,
        url_template: str | None = None,
        block_template: str | None = None,
        link_scripts: bool | None = None,
        redirect_over: int | str | None = None,
        admin_token: str | Sequence[str] | None = None,
        read_token: str | Sequence[str] | None = None,
        mcp_token: str | Sequence[str] | None = None,
        events_url: str | None = None,
        events_secret: str | Sequence[str] | None = None,
        before_save_url: str | None = None,
        before_save_secret: str | Sequence[str] | None = None,
        api_url: str | None = None,
        api_key: str | None = None,
        before_save: BeforeSave | None = None,
        after_save: AfterSave | None = None,
        on_failure: OnFailure | None = None,
        allow_link: AllowLink | None = None,
        on_event: OnEvent | None = None,
        download_hosts: str | Sequence[str] | None = None,
        max_body_bytes: int | None = None,
        max_artifact_bytes: int | None = None,
        memory_limit: int | str | None = None,
        signature_scheme: SignatureScheme | str | None = None,
        signature_tolerance: float | None = None,
        digest_describes_file: bool | None = None,
        api_auth: httpx.Auth | None = None,
        http_client: httpx.AsyncClient | None = None,
        middleware: Sequence[Middleware] | None = None,
        _limits: Limits | None = None,
    ) -> None:
        require_supported_libraries(is_command=False)
        settings = Settings.load(**(locals() | {"stores": None}))  # `stores` adds to the variable's stores.
        components = Components(
            settings,
            named_stores=stores or {},
            hooks=HookRunner(before_save, after_save, on_failure, allow_link, settings),
            on_event=on_event,
            api_auth=api_auth,
            http_client=http_client,
            requires_app=any((storage, stores, fallback, before_save, after_save)),
        )
        self._components = components
        self.deliveries = components.deliveries
        """Look up, read, retry, verify and delete what was delivered."""
        self.events = Events(components.events.outbox)
        """List the events that have not been delivered, and send them again."""

        rejections = components.rejections
        self._results = results = ResultsEndpoint(settings, components.processor, components.create_report, rejections)
        files = FilesEndpoint(settings, components.link_signer, components.link_resolver, components.hooks)
        self._links = keep_signature_out_of_spans(files)
        link_middleware = [Middleware(keep_signature_out_of_spans)]
        endpoints = [
            Route(routes.RESULTS_PATH, results, methods=["POST"]),
            Route(routes.RESULTS_PATH + "/", results, methods=["POST"]),  # Novo may not follow a redirect
            Route(routes.FILES_PATH + "{path:path}", files, methods=files.methods, middleware=link_middleware),
            Route("/healthz", check_liveness),
            Route("/readyz", components.readiness.respond),
        ]
        if settings.admin_token or settings.read_token:
            endpoints += self._create_admin_routes()
        if settings.mcp_token:
            endpoints += self._create_mcp_routes()
        error_handlers = dict.fromkeys((404, 405), partial(handle_routing_error, rejections))
        super().__init__(
            routes=endpoints, middleware=middleware, exception_handlers=error_handlers, lifespan=self.lifespan
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._components.background.start()  # Here, because a mounted app may get no lifespan.
        if may_hold_signature(scope):
            await call_hiding_signature(super().__call__, scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        """A delivery or a link skips Starlette's routing and error handling, unless middleware or Sentry uses them."""
        stack = super().build_middleware_stack()
        if self.user_middleware or sentry.is_imported():
            return stack

        def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            path = "" if scope.get("root_path") else scope.get("path", "")
            method = scope.get("method")
            if method == "POST" and path == routes.RESULTS_PATH:
                return self._results(scope, receive, send)
            if method == "GET" and path.startswith(routes.FILES_PATH) and "\n" not in path:  # As the route's pattern.
                scope["path_params"] = {"path": path.removeprefix(routes.FILES_PATH)}
                return self._links(scope, receive, send)
            return stack(scope, receive, send)

        return dispatch

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        """For the app that mounts this one: `FastAPI(lifespan=receiver.lifespan)`."""
        async with self:
            self._components.background.start()
            yield

    async def aclose(self) -> None:
        """Finish the deliveries in flight, then close connections. The receiver can be used again."""
        self._components.begin_shutdown()
        await self._results.aclose()
        await self._components.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def export_metrics(self, registry: "CollectorRegistry") -> None:
        """Start counting in a Prometheus registry. `serve --metrics-port` does this for you."""
        from novo_receiver.telemetry.metrics import create_metrics

        self._components.metrics = create_metrics(registry)

    def _create_mcp_routes(self) -> list[Route]:
        try:
            require_extra("mcp", "mcp")
        except AdapterError as error:
            raise SettingsError(f"{get_variable_name('mcp_token')} is set, but {error}") from None
        from novo_receiver.web.mcp import McpEndpoint
        from novo_receiver.web.search import TextReader

        components = self._components
        settings = components.settings
        actions = Actions(components.deliveries, components.ledger, components.reader)
        text_reader = TextReader(actions, settings.limits)
        endpoint = McpEndpoint(settings.mcp_token, components.ledger, text_reader, settings.limits)
        return [Route(path, endpoint, methods=["POST"]) for path in (routes.MCP_PATH, routes.MCP_PATH + "/")]

    def _create_admin_routes(self) -> list[Route]:
        # Imported here, so that a receiver without a token starts sooner.
        from novo_receiver.web.api import create_api_route
        from novo_receiver.web.console import create_console_route

        components = self._components
        settings = components.settings
        actions = Actions(components.deliveries, components.ledger, components.reader)
        authenticator = Authenticator(settings.admin_token, settings.read_token, settings.limits)
        return [
            create_api_route(settings, authenticator, actions),
            create_console_route(
                settings,
                authenticator,
                actions,
                components.ledger,
                components.events,
                components.health,
                components.rejections,
                components.attention,
            ),
        ]
