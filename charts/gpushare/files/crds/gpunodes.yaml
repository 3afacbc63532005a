# Generated from api/ by `cargo xtask crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.gpushare.dev
spec:
  group: gpushare.dev
  names:
    kind: GpuNode
    plural: gpunodes
    singular: gpunode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.summary.healthy
      name: Healthy
      type: string
    - jsonPath: .status.summary.freeGib
      name: Free GiB
      type: string
    - jsonPath: .status.summary.tenants
      name: Tenants
      type: integer
    - jsonPath: .status.summary.models
      name: Models
      type: string
    - jsonPath: .status.summary.kept
      name: Kept
      type: string
    - jsonPath: .status.driverVersion
      name: Driver
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "The GPUs of the node of the same name: their health, their free memory and who holds what. The node's device plugin writes the status."
        properties:
          spec:
            description: >-
              What an administrator sets for single GPUs. The node as a whole is configured
              by its labels.
            properties:
              gpus:
                description: >-
                  The GPUs that are cordoned, drained or reserved. `kubectl gpushare cordon`,
                  `drain` and `reserve` write this.
                items:
                  properties:
                    cordoned:
                      description: "True: the GPU takes no new pods. Those on it keep running."
                      type: boolean
                    drain:
                      description: "True: the GPU takes no new pods, and the operator evicts those on it, within their disruption budgets."
                      type: boolean
                    index:
                      description: The GPU's index on the node, as in status.gpus.
                      format: uint32
                      maximum: 255.0
                      minimum: 0.0
                      type: integer
                    reservedFor:
                      description: "A namespace: the GPU takes new pods only from there. Other namespaces' pods on it keep running."
                      maxLength: 63
                      nullable: true
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                  required:
                  - index
                  type: object
                maxItems: 256
                type: array
                x-kubernetes-list-map-keys:
                - index
                x-kubernetes-list-type: map
            type: object
          status:
            description: The node's GPUs as its device plugin last saw them.
            nullable: true
            properties:
              conditions:
                default: []
                description: |-
                  Ready: the node takes new pods. KillProtection: neighbours survive a killed pod. KeeperUpToDate: no
                  replacement of the MPS keeper is waiting for the node's pods to leave. Sharing: the driver can share the GPUs;
                  its message warns of known faults.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              driverVersion:
                description: The version of the NVIDIA driver.
                nullable: true
                type: string
              fixedMode:
                description: |-
                  The one way in which GPUs are handed out, if the node's label gpushare.dev/mode or a driver that is too old
                  for shares fixes it.
                enum:
                - Free
                - Shared
                - Whole
                - null
                nullable: true
                type: string
              gpus:
                default: []
                description: The GPUs, by index. One that has vanished stays here as Failed.
                items:
                  properties:
                    computeCapability:
                      description: The CUDA compute capability, such as 9.0.
                      nullable: true
                      type: string
                    contexts:
                      description: "The MPS contexts that the tenants have: one for each CUDA process."
                      format: uint32
                      minimum: 0.0
                      type: integer
                    cordoned:
                      description: True while the spec cordons or drains the GPU.
                      type: boolean
                    externalGib:
                      description: The shareable memory that is lost to those processes. No pod is placed in it.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    externalMib:
                      description: >-
                        The memory in use by processes that have no share of this GPU, such as a
                        program on the node itself. Rounded.
                      format: uint64
                      minimum: 0.0
                      type: integer
                    faultsRepeat:
                      description: >-
                        Faults have repeated, and the pod that causes them is not known yet. New pods
                        prefer other GPUs.
                      type: boolean
                    freeGib:
                      description: The shareable memory that no container holds, less externalGib.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    health:
                      description: |-
                        Healthy: a kernel ran through MPS. Starting: not checked yet. Faulted: MPS is not working, and is being
                        recovered. Failed: the hardware or its set-up is at fault. Containers start only on a Healthy GPU.
                      enum:
                      - Starting
                      - Healthy
                      - Faulted
                      - Failed
                      type: string
                    index:
                      description: The GPU's index on the node, as nvidia-smi shows it.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    keptFor:
                      description: >-
                        The namespace or share for which the GPU is kept. No one else's pod gets its
                        free memory.
                      nullable: true
                      properties:
                        by:
                          description: "Reservation: by the spec. Isolation: by a pod on it whose share asks for that."
                          enum:
                          - Reservation
                          - Isolation
                          type: string
                        namespace:
                          description: The only namespace whose pods the GPU takes.
                          type: string
                        share:
                          description: "With isolation PerShare: the only share whose pods it takes."
                          nullable: true
                          type: string
                      required:
                      - by
                      - namespace
                      type: object
                    lastFaultTime:
                      description: When the latest of them came.
                      format: date-time
                      nullable: true
                      type: string
                    maxContexts:
                      description: The most MPS contexts that the GPU can have.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    memoryMib:
                      description: All of the GPU's memory.
                      format: uint64
                      minimum: 0.0
                      type: integer
                    message:
                      description: Why the GPU is not healthy.
                      nullable: true
                      type: string
                    mode:
                      description: "Free, Shared or Whole: how the GPU is held now."
                      enum:
                      - Free
                      - Shared
                      - Whole
                      type: string
                    model:
                      description: The model's name.
                      type: string
                    mps:
                      description: "The state of the GPU's MPS daemon and server: Active, Fault or Down."
                      enum:
                      - Down
                      - Active
                      - Fault
                      type: string
                    multiprocessors:
                      description: The number of streaming multiprocessors.
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    nvlinkPeers:
                      description: The indexes of the node's other GPUs that this one reaches over NVLink.
                      items:
                        format: uint32
                        minimum: 0.0
                        type: integer
                      type: array
                    quarantinedTemplates:
                      description: |-
                        The templates of the pods that were shown to fault this GPU: their controller's UID, and its revision if it has
                        several. New pods from these are quarantined on any GPU.
                      items:
                        type: string
                      type: array
                    recentFaults:
                      description: >-
                        The GPU's faults and hardware failures in the last hour, counted since the
                        device plugin started.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    shareableGib:
                      description: >-
                        The memory that shares can have. About 1 GiB is kept back for the driver, MPS
                        and the health check.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    tenants:
                      description: The containers that the kubelet has given this GPU or a part of it.
                      items:
                        properties:
                          blocked:
                            description: |-
                              Why the container may not start: its pod bypassed gpushare's scheduler, and got a GPU that is cordoned or kept
                              for others.
                            nullable: true
                            type: string
                          busyPercent:
                            description: |-
                              The part of the last ten seconds in which the container had work on the GPU, rounded. It is as old as usedMib,
                              and absent if it is not measured.
                            format: uint32
                            minimum: 0.0
                            nullable: true
                            type: integer
                          computeBurst:
                            description: True when that cap holds only while a neighbour is busy.
                            type: boolean
                          computeLimitMessage:
                            description: Why the cap is not the one that was asked for, or is not known to be safe.
                            nullable: true
                            type: string
                          computeLimitPercent:
                            description: |-
                              The cap in force on each process's streaming multiprocessors. Absent when the container holds the whole GPU, or
                              sets a cap of its own that cannot be read from its pod.
                            format: uint32
                            minimum: 0.0
                            nullable: true
                            type: integer
                          computeLimitSafety:
                            description: "Whether cuBLAS gives right answers under that cap on this GPU: Safe, Untested or Unsafe."
                            enum:
                            - Safe
                            - Untested
                            - Unsafe
                            - null
                            nullable: true
                            type: string
                          container:
                            description: The container's name.
                            type: string
                          formerResource:
                            description: >-
                              The resource under which the container holds the whole GPU, if the node no
                              longer offers that resource.
                            nullable: true
                            type: string
                          limitGib:
                            description: The container's share of the GPU's memory. Absent when it holds the whole GPU.
                            format: uint32
                            minimum: 0.0
                            nullable: true
                            type: integer
                          mps:
                            description: "Attached: every CUDA process goes through MPS. Outside: at least one does not. Idle: there is none."
                            enum:
                            - Idle
                            - Attached
                            - Outside
                            type: string
                          namespace:
                            description: The pod's namespace.
                            type: string
                          peakMib:
                            description: The most GPU memory that the container was seen to use, rounded.
                            format: uint64
                            minimum: 0.0
                            type: integer
                          pod:
                            description: The pod's name.
                            type: string
                          podUid:
                            description: The pod's UID.
                            type: string
                          processes:
                            description: The container's processes that have a CUDA context.
                            format: uint32
                            minimum: 0.0
                            type: integer
                          quarantine:
                            description: |-
                              Suspect: it is on an MPS server of its own for now, because the GPU's faults repeated. Quarantined: its pod was
                              shown to fault a GPU, or replaces one that was, and stays on a server of its own.
                            enum:
                            - Suspect
                            - Quarantined
                            - null
                            nullable: true
                            type: string
                          share:
                            description: The GpuShare that the pod was admitted to, if any.
                            nullable: true
                            type: string
                          usedMib:
                            description: |-
                              The GPU memory in use by all of the container's processes, rounded. It is a few seconds old, or as old as
                              slowUsage says.
                            format: uint64
                            minimum: 0.0
                            type: integer
                        required:
                        - container
                        - mps
                        - namespace
                        - peakMib
                        - pod
                        - podUid
                        - processes
                        - usedMib
                        type: object
                      type: array
                    utilizationPercent:
                      description: >-
                        The part of the last second or so in which any kernel ran on the card, rounded.
                        It is as old as usedMib.
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    uuid:
                      description: The GPU's UUID.
                      type: string
                  required:
                  - contexts
                  - freeGib
                  - health
                  - index
                  - maxContexts
                  - memoryMib
                  - mode
                  - model
                  - mps
                  - shareableGib
                  - uuid
                  type: object
                type: array
              injection:
                description: "How the driver reaches a container: Runtime, CDI or Mounts."
                nullable: true
                type: string
              slowUsage:
                description: "In a large cluster: how old the usage figures here can be, and where live ones are."
                nullable: true
                properties:
                  intervalSeconds:
                    description: The time between two writes in which only usage has changed.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  namespace:
                    description: The namespace of the device plugin's pod.
                    type: string
                  pod:
                    description: The name of that pod.
                    type: string
                  port:
                    description: The port on which it serves the live figures, at /gpus.
                    format: uint16
                    maximum: 65535.0
                    minimum: 0.0
                    type: integer
                required:
                - intervalSeconds
                - namespace
                - pod
                - port
                type: object
              summary:
                description: The GPUs at a glance.
                nullable: true
                properties:
                  freeGib:
                    description: The free GiB of each GPU, by index.
                    type: string
                  healthy:
                    description: Healthy GPUs out of all, such as 3/4.
                    type: string
                  kept:
                    description: >-
                      The GPUs that are cordoned or kept for one namespace, by index, such as
                      0=cordoned,2=team-a.
                    type: string
                  models:
                    description: The GPU models.
                    type: string
                  tenants:
                    description: The number of containers that hold a GPU or a part of one.
                    format: uint32
                    minimum: 0.0
                    type: integer
                required:
                - freeGib
                - healthy
                - models
                - tenants
                type: object
            type: object
        required:
        - spec
        title: GpuNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
