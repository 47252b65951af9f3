"""Records a forward as a list of kernels over one planned block of memory, and replays it in native code.

`recorder` watches one ordinary call, `lowering` has kernels for torch's operators, `memory` plans the block, and
`replay` runs the result.
"""
