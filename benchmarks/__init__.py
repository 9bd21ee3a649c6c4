"""Side-by-side timings with SpeechBrain."""
