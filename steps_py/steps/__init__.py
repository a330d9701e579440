"""The entry function of each command, which Python programs can also call.

An entry function takes its inputs and outputs by position, then its settings, and returns a
StepStatus. It imports the module that does the work only once there is work to do, so that an
up-to-date step loads neither torch nor NumPy.
"""
