"""The child process, in which a runtime's crashes and memory are not ours.

With --python it runs under another interpreter, from these files alone. So they import nothing
else of normfold, and keep to Python 3.9, NumPy 1 and 2, and onnxruntime 1.18.
"""
