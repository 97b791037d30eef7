"""Headless Chromium, for the tests that render the HTML reports."""

import os
import shutil
import subprocess

CHROMIUM_PATH = shutil.which("chromium")
CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
# Viewport width of a phone, in pixels.
PHONE_WIDTH = 390


def run_chromium(directory, *arguments):
    """Run Chromium with `arguments` and a profile under `directory`, and return its stdout."""
    flags = [*CHROMIUM_FLAGS, f"--user-data-dir={directory}/profile"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    process = subprocess.run([CHROMIUM_PATH, *flags, *arguments], capture_output=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stdout.decode()
