"""Compiles the Triton kernels ahead of time, which needs no card. Run it without Triton's interpreter."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from anyrank.models.kernels import scan
from anyrank.trainers.invariance.randomness.noise_triton import fill_kernel


def noise_kernel(pointer, bits, is_mask, rows):
    # Triton turns an argument that is 1 into a constant, as it will the number of repeats and the last stride.
    signature = {"output": pointer, "keys": "*i64", "shape": ("i32", "constexpr", "i32", "i32")}
    signature |= {"strides": ("i32", "i32", "i32", "constexpr"), "rows": rows}
    signature |= {"site_salt": "i64", "call_salt": "i64", "limit": "i64"}
    constants = {"axes": 4, "bits": bits, "is_mask": is_mask, "tile_height": 4, "tile_width": 256}
    signature |= dict.fromkeys(constants, "constexpr")
    return ASTSource(fill_kernel, signature, constants | {(2, 1): 1, (3, 3): 1})


def scan_kernel(kernel, pointer):
    signature = dict.fromkeys(kernel.arg_names, pointer) | {"steps": "i32", "neurons": "i32", "block": "constexpr"}
    return ASTSource(kernel, signature, {"block": scan.BLOCK})


def compile_for(architecture, source, options=None):
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
    print(f"{source.name} compiled for sm_{architecture}")
    return compiled.asm["ptx"]


for architecture in (80, 90):
    for arguments in [("*i1", 23, True), ("*fp64", 52, False)]:
        ptx = compile_for(architecture, noise_kernel(*arguments, rows="i32"))
        assert "div.s32" in ptx
        assert "div.s64" not in ptx  # A GPU has no instruction for that, and takes about a hundred.
    compile_for(architecture, noise_kernel("*i1", 23, True, rows="i64"))
    for pointer in ("*fp32", "*fp64"):
        assert "fma." not in compile_for(architecture, scan_kernel(scan.forward_kernel, pointer), scan.EXACT)
        compile_for(architecture, scan_kernel(scan.backward_kernel, pointer), scan.EXACT)
