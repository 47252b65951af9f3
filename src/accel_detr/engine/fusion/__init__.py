"""Finds convolution, norm, residual and activation patterns in any backbone or neck, and runs them fused.

`trace` records what a module's forward does, `patterns` merges the recorded steps, `plan` runs the result, and
`region` decides on every call whether that is safe.
"""

from accel_detr.engine.fusion.region import Census, census, install_regions

__all__ = ["Census", "census", "install_regions"]
