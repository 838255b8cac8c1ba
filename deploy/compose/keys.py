"""keys.py FOLDER: makes the keys that are missing under FOLDER, and prints them all."""

import secrets
import sys
from pathlib import Path

KEYS = {"api": "API key", "admin": "Admin key", "grafana": "Grafana password (user admin)"}

for name, label in KEYS.items():
    file = Path(sys.argv[1], name, "key")
    if not file.exists() or not file.read_text():
        file.parent.mkdir(exist_ok=True)
        file.write_text(secrets.token_hex(24))
        # Each container runs as another user. What guards a key is who mounts its volume.
        file.chmod(0o644)
    print(f"{label}: {file.read_text()}")
