"""What would open a flow that the guard denies, or why nothing can. `survey` and `denials` both ask here."""
