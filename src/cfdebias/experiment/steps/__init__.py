"""The steps that the workflow's rules run.

`cfdebias step NAME` calls the function NAME in NAME.py, with one option for each parameter. A
function is named after its rule. `task_source` is always a built-in task's name or a task file.
"""
