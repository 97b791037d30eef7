"""The download of `fetch_model` includes every file that an offline compute node needs."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40
FILES_BY_MODEL = {
    "me/adapter": {
        "adapter_config.json": json.dumps({"base_model_name_or_path": "me/tweets"}),
        "adapter_model.safetensors": "adapter",
    },
    "me/tweets": {
        name: name
        for name in ("config.json", "vocab.txt", "bpe.codes", "model.safetensors", "tf_model.h5")
    },
}


class HubRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        model = "/".join(parts[1:3])
        action = parts[3]
        files = FILES_BY_MODEL[model]
        file_entries = [
            {"type": "file", "path": name, "size": len(content), "oid": name}
            for name, content in files.items()
        ]
        model_info = {
            "id": model,
            "sha": COMMIT,
            "siblings": [{"rfilename": name} for name in files],
        }
        response = json.dumps(file_entries if action == "tree" else model_info)
        body = (files[parts[-1]] if action == "resolve" else response).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET  # noqa: N815 (the name that http.server calls)

    def log_message(self, *_):
        pass


def test_download_model_fetches_adapter_base_model_and_bpe_codes(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "HF_HOME": str(tmp_path),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        script = "from cfdebias.models import hub; print(hub.download_model('me/adapter'))"
        try:
            revision = subprocess.check_output([sys.executable, "-c", script], env=environment)
        finally:
            server.shutdown()
    assert revision.decode().strip() == COMMIT
    base_model_cache = tmp_path / "hub/models--me--tweets"
    filenames = {file.name for file in (base_model_cache / "snapshots" / COMMIT).iterdir()}
    assert filenames == {"config.json", "vocab.txt", "bpe.codes", "model.safetensors"}
    assert (
        base_model_cache / "refs/main"
    ).read_text() == COMMIT  # an offline node needs this reference
