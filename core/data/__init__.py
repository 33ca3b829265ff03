"""Imports users' data files, and renders their rows as tokens."""

import os

# Here, in the lowest layer that uses the Hub: its libraries read these once, when they are imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Xet transfers run in native code that a cancel cannot reach.
os.environ.setdefault("HF_HUB_DISABLE_XET", "1")
