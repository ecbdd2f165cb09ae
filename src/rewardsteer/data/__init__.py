"""Readers of users' files, and safe writing of ours."""
