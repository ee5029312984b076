"""The release number. A checkout that runs uninstalled has no package metadata to read it from."""

VERSION = "0.1.0"
