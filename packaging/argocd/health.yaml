# Teaches Argo CD the health of an Upgrade. This is a patch for Argo CD's ConfigMap, not a whole manifest:
#   kubectl -n argocd patch configmap argocd-cm --type merge --patch-file health.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.k0s-agent.dev_Upgrade: |
    local status = obj.status or {}
    -- An older status may say Complete of the version that was just replaced.
    if status.observedGeneration == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for k0s-agent to read this Upgrade"}
    end

    local holding, upkeep_due = {}, false
    for _, condition in ipairs(status.conditions or {}) do
      if condition.status == "True" then
        holding[condition.type] = condition
      elseif condition.type == "Ready" and condition.reason == "Due" then
        -- A reboot or a renewal of certificates is still to come, which is no fault.
        upkeep_due = true
      end
    end

    if holding.Stalled then
      return {status = "Degraded", message = holding.Stalled.message}
    elseif holding.Ready then
      return {status = "Healthy", message = status.message}
    elseif status.phase == "Complete" and not upkeep_due then
      -- The phase stays Complete when a host is no longer seen on the target.
      return {status = "Degraded", message = status.message}
    elseif status.phase == "Paused" then
      return {status = "Suspended", message = status.message}
    end
    return {status = "Progressing", message = status.message}
