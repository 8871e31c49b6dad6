"""What the processor that Numba compiles for offers. `NUMBA_CPU_FEATURES` can hide some of it."""

from numba.core.registry import cpu_target

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_HAS = set(_FEATURES.split(","))

HAS_MASK_REGISTERS = "+avx512f" in _HAS
HAS_MASKED_LOADS = "+avx" in _HAS  # NEON has none, and LLVM would branch for every lane
REGISTER_LANES = 16 if HAS_MASK_REGISTERS else 8 if HAS_MASKED_LOADS else 4
REGISTERS = 32 if HAS_MASK_REGISTERS or _TRIPLE.startswith(("aarch64", "arm64")) else 16
