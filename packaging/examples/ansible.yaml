# Installs or upgrades k0s-agent from packages on this machine. The hosts need no network.
#   ansible-playbook -i inventory -e dist=$PWD/dist ansible.yaml
- name: Install k0s-agent
  hosts: all
  become: true
  vars:
    version: 0.3.0
    machine: "{{ ansible_facts['architecture'] }}"
    arch: "{{ {'x86_64': 'amd64', 'aarch64': 'arm64'}[machine] }}"
    is_debian: "{{ ansible_facts['os_family'] == 'Debian' }}"
    deb: "k0s-agent_{{ version }}_{{ arch }}.deb"
    rpm: "k0s-agent-{{ version }}-1.{{ machine }}.rpm"
    package: "{{ deb if is_debian | bool else rpm }}"
    folder: /var/cache/k0s-agent-packages
  tasks:
    - name: Make a folder that only root can write to
      ansible.builtin.file:
        path: "{{ folder }}"
        state: directory
        mode: "0755"

    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ dist }}/{{ package }}"
        dest: "{{ folder }}/{{ package }}"
        mode: "0644"

    - name: Install the deb
      ansible.builtin.apt:
        deb: "{{ folder }}/{{ package }}"
      when: is_debian | bool

    - name: Install the rpm
      ansible.builtin.dnf:
        name: "{{ folder }}/{{ package }}"
        # The hosts do not have the release's key. Check the signed SHA256SUMS before this play.
        disable_gpg_check: true
        disablerepo: "*"
      when: not is_debian | bool

    - name: See that the agent runs
      ansible.builtin.service:
        name: k0s-agent
        state: started
        enabled: true
