"""A functional model of Hopper that runs the CuTe kernel's PTX with no GPU.

It knows only the instructions that the kernel uses. Warps and asynchronous copies run in a random
order, so a missing barrier shows as a wrong result, a reported race or a reported deadlock.
"""
