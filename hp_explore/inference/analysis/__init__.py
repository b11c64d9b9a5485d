"""What inference finds out before its passes: facts about the program, and the resolved pins."""
