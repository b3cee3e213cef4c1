"""Generated and mutated searches and config files, none of which may cause a 500, a crash or a hang."""
