"""`whynan fix`: choose a patch, search for one that heals the whole job, and run the job with each."""
