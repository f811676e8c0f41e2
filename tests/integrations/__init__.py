"""Real third-party libraries, trainers, Ray, the command line and the manual."""
