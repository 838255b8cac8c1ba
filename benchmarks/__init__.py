"""Measures opserve beside the bare engine and other servers. See docs/performance.md."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
