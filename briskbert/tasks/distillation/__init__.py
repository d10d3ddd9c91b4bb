"""Learning a teacher's outputs, for any task but pretraining."""
