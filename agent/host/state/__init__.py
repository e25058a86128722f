"""The values that a pass of the host's loop works with: journal, observation, memory and decision."""
