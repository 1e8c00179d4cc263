"""Readers of motion capture files: BVH, C3D, TRC, CSV and MATLAB."""
