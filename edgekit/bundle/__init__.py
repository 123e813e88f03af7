"""The folder that crosses from workstation to device."""
