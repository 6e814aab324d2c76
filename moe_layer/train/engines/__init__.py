"""What shards a job's weights and reduces its gradients."""
