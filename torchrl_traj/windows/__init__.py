"""History windows, future windows and n-step transitions.

A *window* holds an entry's values at nearby steps, such as a stack of frames or a chunk of actions.
"""
