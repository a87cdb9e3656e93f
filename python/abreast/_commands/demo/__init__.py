"""The script that `abreast demo` runs, first on one worker and then on several."""
