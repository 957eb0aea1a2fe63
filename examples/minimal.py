"""The smallest receiver. Everything comes from the environment, which `dev` fills in.

scripts/dev --app examples.minimal:receiver
"""

from novo_receiver import Receiver

receiver = Receiver()
