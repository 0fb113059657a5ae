"""The admission policies, which guard each new pod and refuse the rest."""
