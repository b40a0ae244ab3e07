"""Decisions by a checkpoint's own joint-schema head, as Clef has one."""
