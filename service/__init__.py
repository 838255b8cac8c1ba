"""The server: transports, metrics and the command line around the runtime."""

import os

from opserve.runtime.core.environment import set_library_defaults

set_library_defaults(os.environ)
