"""Terminal tasks made from the rows of SWE-bench, SWE-Gym and SWE-smith: their set-up and their grading.

They have been compared with the makers' own tools as follows. All 1,025 published rows of SWE-bench Verified, Lite and
dev get the test command of their `eval_script`, and the 402 of Multilingual and Multimodal dev are skipped as not
Python. Five published SWE-Gym rows get SWE-Gym's command, and four logs from SWE-smith's source get its verdicts.

Nine SWE-bench rows (Django 3.0, SymPy, Sphinx, pytest and marshmallow) and four SWE-smith branches of apispec ran under
bubblewrap, in stand-in images with the real repository, installed by the official recipe. apispec's test lists were
made with `swesmith`. Each fix got 1, doing nothing got 0 on the five rows tried, and the official grading agreed.
Printing fake passes ended as `tampered` in all six repositories, while the official grading accepted it.
"""
