"""What a job did with its cores, as figures and as a page. Simulated jobs are reported alike."""
