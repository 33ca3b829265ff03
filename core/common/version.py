"""The release number, kept here so that clients need not scan package metadata at start."""

VERSION = "0.1.0"
