- insert:
    - id: cowfs
      name: dsh-cowfs
