"""Build `device.cpp` and load it, which has to happen before torch looks for its devices."""

import ctypes
import hashlib
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_SOURCE = Path(__file__).with_name("device.cpp")


def _load():
    torch, version = Path(find_spec("torch").origin).parent, metadata.version("torch")
    if "torch" in sys.modules:
        raise ImportError("torch is already imported. Import `mock_card` first.")
    if any(torch.glob("lib/libtorch_cuda*")):
        raise ImportError(f"torch {version} has CUDA. The stand-in needs torch's CPU build.")
    digest = hashlib.sha256(_SOURCE.read_bytes() + f"{torch} {version}".encode()).hexdigest()
    built = _SOURCE.parents[3] / "build" / "mock_card" / f"{digest[:16]}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        command = ["c++", "-std=c++20", "-shared", "-fPIC", _SOURCE, "-o", built]
        command += ["-isystem", torch / "include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run([*command, "-Wl,--no-as-needed", "-lc10", "-ltorch_cpu"], check=True)
    return ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)


LIBRARY = _load()
LIBRARY.mock_counter.restype = ctypes.c_long
