"""The command line. It imports torch only once there is a target to load."""
