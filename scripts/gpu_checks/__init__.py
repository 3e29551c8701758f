"""The GPU check. What `gpu_check.py` imports needs only the standard library; the stages run in other processes.

It has run only on a CPU. CI runs it whole, offline, and `pytest -m exhaustive tests/gpu` shows that each of eight
planted faults fails its stage. It has passed with the staged wheels beside Python 3.12, torch 2.11.0 for CUDA 13 and
triton 3.6.0. torch's `varlen_attn` is tested with a stand-in for its CUDA kernel, also in torch 2.11's version.

flash-linear-attention 0.6.2 and Liger 0.8.7 have run once under Triton's interpreter in float32, with a few casts and
one square root rewritten. On tiny packed models, log-probabilities were within 1e-6 of transformers' own, and each
tensor's gradient within 0.06%.
"""
