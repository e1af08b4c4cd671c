"""What the trials prove, whatever served them: winners, gain, harm and health. No I/O."""
