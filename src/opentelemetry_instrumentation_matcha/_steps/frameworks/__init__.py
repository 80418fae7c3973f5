"""Follows the training frameworks' loops. Each module is imported only once the job has imported its framework."""
