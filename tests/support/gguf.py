"""GGUF files for llama.cpp, by the product's own writers."""

from pathlib import Path

from greenroom.core.common.operation import OperationContext
from greenroom.core.models import runtime

with runtime.importing():
    from greenroom.core.models.export.gguf_files import write_adapter, write_model

__all__ = ["write_adapter", "write_gguf"]


def write_gguf(model_folder, out_path, precision="F32"):
    """`precision` is that of the layers' matrices: F32, F16, Q8_0 or Q4_0. With Q4_0 the embeddings are Q8_0."""

    def choose(name, _):
        return "Q8_0" if precision == "Q4_0" and "blk" not in name else precision

    write_model(Path(model_folder), out_path, OperationContext(), choose)
    return out_path
