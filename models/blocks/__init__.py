"""Layers, transforms and losses that several baselines share.

Module attributes are named as in the authors' checkpoints, so that those load unchanged.
"""
