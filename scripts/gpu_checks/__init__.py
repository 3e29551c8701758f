"""The GPU check. What `gpu_check.py` imports needs only the standard library; the stages run in other processes."""
