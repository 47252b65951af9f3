"""Times stock and optimized code side by side, and checks that they agree."""
