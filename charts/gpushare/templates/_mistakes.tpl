{{/*
Which objects the operator checks for mistakes. It gets only those that ask for a GPU or try to. The patterns cover the
spellings that api/src/mistake/spelling.rs knows.
*/}}
{{- define "gpushare.mistakes.webhooks" -}}
{{- $right := list "gpushare.dev/memory-gib" "gpushare.dev/sidecar" "nvidia.com/gpu.gpushare" .Values.wholeGpuResource }}
- name: pod
  rules:
    - {operations: [CREATE], apiGroups: [""], resources: [pods]}
  conditions:
    # The warning would go to the controller.
    - name: has-no-controller
      expression: "!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false))"
    # Admission has seen a share pod already, so one that looks right is not sent again.
    - name: looks-wrong
      expression: >-
        !object.metadata.?labels['gpushare.dev/share'].hasValue() && {{ include "gpushare.mistakes.namesShare" "object" }}
        || {{ include "gpushare.mistakes.asksForGpu" (list "object" $right) }}
        || object.metadata.?annotations['gpushare.dev/admitted'].hasValue()
        && [object.spec.?containers, object.spec.?initContainers].exists(containers, containers.orValue([]).exists(c,
        c.?env.orValue([]).exists(variable, variable.name == 'CUDA_VISIBLE_DEVICES')))
- name: workload
  rules:
    - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets, replicasets]}
    - {apiGroups: [batch], resources: [jobs, cronjobs]}
  conditions:
    - name: is-written-by-a-user
      expression: >-
        !has(object.metadata.deletionTimestamp)
        && !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false))
    - name: concerns-gpus
      expression: >-
        {{ include "gpushare.mistakes.namesShare" "object" }}
        || [object.kind == 'CronJob' ? object.spec.jobTemplate : object].exists(parent,
        {{ include "gpushare.mistakes.namesShare" "parent" }}
        || {{ include "gpushare.mistakes.namesShare" "parent.spec.template" }}
        || {{ include "gpushare.mistakes.asksForGpu" (list "parent.spec.template" list) }})
- name: share
  rules:
    - {apiGroups: [gpushare.dev], apiVersions: [v1alpha1], resources: [gpushares]}
- name: quota
  rules:
    - {apiGroups: [""], resources: [resourcequotas]}
  conditions:
    - name: concerns-gpus
      expression: >-
        object.?spec.?hard.orValue({}).exists(key,
        key.matches('(?i)gpu-?share[^/]*/|/memory-gib$') || key.endsWith({{ toJson .Values.wholeGpuResource }}))
{{- end }}

{{/* CEL: whether an object or a template has a label or an annotation that could be the share's. */}}
{{- define "gpushare.mistakes.namesShare" -}}
[{{ . }}.?metadata.?labels, {{ . }}.?metadata.?annotations].exists(keys, keys.orValue({}).exists(key,
{{- " " }}key.matches('(?i)^gpu-?share([.][^/]*)?/(.*share.*|.{3,7})$')))
{{- end }}

{{/* CEL: whether a pod or a template asks for a resource that looks like a GPU: (list "object" $exceptions). */}}
{{- define "gpushare.mistakes.asksForGpu" -}}
[{{ first . }}.spec.?containers, {{ first . }}.spec.?initContainers].exists(containers, containers.orValue([]).exists(c,
{{- " " }}c.?resources.?limits.orValue({}).exists(name,
{{- " " }}name.matches('(?i)^gpu-?share([.][^/]*)?/|/memory-gib$|^nvidia[.]com/gpu')
{{- with last . }} && !(name in {{ toJson . }}){{ end }})))
{{- end }}
