"""Conditions and derived features in SQL. Imported only when a job has one."""
