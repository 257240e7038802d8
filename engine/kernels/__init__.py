"""The compiled passes over a model's values. Only the compiler's process imports these; others use `engine.calls`.

To follow a push, start at `push.py`.
"""
