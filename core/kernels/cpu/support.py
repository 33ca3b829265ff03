"""Whether the kernels can run on this processor. Asking compiles nothing."""

import functools


@functools.cache
def why_not_on_this_processor() -> str | None:
    try:
        from llvmlite.binding import get_host_cpu_features

        features = get_host_cpu_features()
    except (ImportError, OSError, RuntimeError) as error:
        return f"Numba cannot start ({error})"
    return None if features.get("avx2") and features.get("fma") else "this processor has no AVX2"
