"""Download the real wheels of corpus.toml into a cache. Run it to fetch some by name, or all."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

WHEELS = tomllib.loads(Path(__file__).with_name("corpus.toml").read_text())
CACHE = Path(os.environ.get("WHEELSLIM_CORPUS") or Path.home() / ".cache/wheelslim/corpus")


def fetch(name: str) -> Path:
    entry = WHEELS[name]
    path = CACHE / entry["file"]
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
            command += ["--only-binary=:all:", "--python-version", entry["python"]]
            command += ["--platform", entry["platform"], entry["requirement"]]
            subprocess.run(command, check=True)
            Path(folder, entry["file"]).replace(path)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    if digest.hexdigest() != entry["sha256"]:
        raise SystemExit(f"{path} does not have the hash that corpus.toml pins; delete it")
    return path


if __name__ == "__main__":
    for wanted in sys.argv[1:] or WHEELS:
        print(fetch(wanted))
