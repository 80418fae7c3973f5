"""Works out who this process is: its run, rank and attempt, and which GPUs are its own."""
