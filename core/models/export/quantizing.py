"""Writes a merged model as one quantized GGUF file. K-quants are left to llama.cpp's own tool."""

import shutil
import subprocess
from pathlib import Path

from ...common.errors import GreenroomError, UnavailableError
from ...common.operation import OperationContext
from ...schema.exports import GgufType
from .gguf_files import ServingDefaults, write_model

_TOOL = "llama-quantize"
_PLAIN = ("f16", "q8_0", "q4_0")


def require_writable(kind: GgufType) -> None:
    if kind not in _PLAIN and not shutil.which(_TOOL):
        raise UnavailableError(
            f"{kind} needs llama.cpp's {_TOOL} on the engine's PATH. Install llama.cpp and restart the engine, "
            f"or choose one of {', '.join(_PLAIN)}."
        )


def write_quantized(merged: Path, out: Path, kind: GgufType, defaults: ServingDefaults, task: OperationContext) -> None:
    """Write `out` from the folder of a merged model, in which it may leave a scratch file."""

    def precision(name: str, _: str) -> str:
        # The embeddings and the output layer lose the most at four bits.
        return "Q8_0" if kind == "q4_0" and not name.startswith("blk.") else kind.upper()

    if kind in _PLAIN:
        write_model(merged, out, task, precision, defaults)
        return
    write_model(merged, whole := merged / out.name, task, defaults=defaults)
    task.report(f"Quantizing to {kind}")
    with (log := merged / "quantize.log").open("wb") as sink:
        command = [str(shutil.which(_TOOL)), str(whole), str(out), kind.upper()]
        tool = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink)
    try:
        while tool.poll() is None and not task.stop.wait(0.1):
            pass
    finally:
        tool.kill()
        tool.wait()
    task.check()
    if tool.returncode:
        said = log.read_text(encoding="utf-8", errors="replace").strip()[-300:]
        raise GreenroomError(f"{_TOOL} failed: {said} Update llama.cpp, or choose one of {', '.join(_PLAIN)}.")
